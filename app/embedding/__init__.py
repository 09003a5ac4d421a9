"""Running a device inside a program of the user's own."""

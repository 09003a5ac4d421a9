"""What everything else builds on: errors, records, files, arrays, random streams and settings."""

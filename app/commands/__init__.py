"""The commands. Each file has the function that Python users call, and the `main` that the terminal calls.

To add one, write NAME.py here and list it in `COMMANDS`, in cli/__init__.py. cli/options.py explains options.
Type checkers and editors also need its function imported in the package's own __init__.py.
"""

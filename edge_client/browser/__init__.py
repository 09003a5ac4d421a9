"""The device in a phone's browser: what runs there on Pyodide, and the files that the gateway serves."""

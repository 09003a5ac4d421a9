"""What `pocketfed init` needs: a look at the data, and a first experiment and model to suit it."""

"""One module for each data format. `base.Format` says what each of them provides."""

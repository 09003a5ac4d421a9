"""The experiments of McMahan et al. (2017), and the rounds that they report."""

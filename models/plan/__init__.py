"""The exported plan, and running it on LiteRT."""

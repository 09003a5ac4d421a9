"""What the formats share for reading files as people save them: folders, lines, cells and CSV."""

"""The bus itself: connecting, closing, signals, forks and bounds."""

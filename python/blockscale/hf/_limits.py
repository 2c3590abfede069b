"""Calibration's sizes, which the commands state before transformers is imported."""

CALIBRATION_TOKENS = 16384  # by default
MOST_CALIBRATION_BYTES = 16 << 20  # all of a text is tokenized

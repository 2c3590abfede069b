"""The benchmark behind `blockscale bench`. Its Python names are private."""

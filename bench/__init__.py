"""Speed, memory and calibration studies. Run `python -m bench --help`."""

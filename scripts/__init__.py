"""The programs behind `make install` and `make run`. They are not part of any distribution."""

"""`calibrate --against`: how two models' endings differ. The *reference* is `--server`'s, the *other* that flag's."""

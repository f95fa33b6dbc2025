"""The parts of the `train` command: the model, its data, the loop and the files it writes."""

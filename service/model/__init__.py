"""The front end's view of the model: its files, tokenizer, chat template and sampling defaults, but no weights."""

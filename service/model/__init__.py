"""What the front end knows of the model: its files, tokenizer, chat template and sampling defaults. No weights."""

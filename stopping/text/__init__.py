"""From tokens to text: the vocabulary, the detokenizer, a stream of text, and the search for stops in it."""

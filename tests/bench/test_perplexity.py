from bench.perplexity import CHUNK, cut_into_chunks


def test_a_bos_token_replaces_the_first_of_each_chunk_and_moves_no_other():
    tokens = list(range(10, 10 + 3 * CHUNK))
    assert cut_into_chunks(tokens, [], 2) == [tokens[:CHUNK], tokens[CHUNK : 2 * CHUNK]]
    assert cut_into_chunks(tokens, [1], 2) == [[1, *tokens[1:CHUNK]], [1, *tokens[CHUNK + 1 : 2 * CHUNK]]]

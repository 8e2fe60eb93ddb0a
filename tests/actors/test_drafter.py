from actors.drafter import Drafter


def test_nothing_is_guessed_without_an_earlier_match():
    assert Drafter([1, 2, 3, 4, 2, 3]).draft(5) == ()


def test_a_longer_match_earns_a_longer_guess():
    drafter = Drafter([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3])
    assert drafter.draft(5) == (4,)
    drafter.extend([4, 5])
    assert (drafter.draft(5), drafter.draft(2)) == ((6, 7, 8), (6, 7))
    drafter.extend([0])
    assert drafter.draft(5) == ()


def test_a_guess_goes_round_a_short_loop():
    assert Drafter([1, 2] * 6).draft(5) == (1, 2, 1, 2, 1)


def test_a_match_is_found_far_back_in_a_long_prompt_and_never_across_tokens():
    assert Drafter([7, 8, 9, 70_000, *range(100, 5000), 7, 8, 9]).draft(5) == (70_000,)
    assert Drafter([256, 512, 768, 0, 5, 1, 2, 3]).draft(5) == ()

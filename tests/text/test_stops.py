import random

from redshard_router.text.stops import StopMatcher


def test_against_a_search_of_the_whole_text_after_every_piece():
    rng = random.Random(0)

    def text(shortest, longest):
        return "".join(rng.choices("abc", k=rng.randint(shortest, longest)))

    endings = set()
    for _ in range(3000):
        stops = [text(1, 6) for _ in range(rng.randint(1, 3))]
        matcher, seen, sent = StopMatcher(stops), "", ""
        for piece in (text(0, 4) for _ in range(8)):
            seen += piece
            sent += matcher.feed(piece)
            matches = [seen.index(stop) for stop in stops if stop in seen]
            assert bool(matcher.matched) == bool(matches)
            if matches:
                seen = seen[: min(matches)]
                assert sent == seen
                break
            open_tails = (
                at for at in range(len(seen) + 1) if any(s.startswith(seen[at:]) for s in stops)
            )
            assert sent == seen[: min(open_tails)]
        assert sent + matcher.flush() == seen
        endings.add(bool(matcher.matched))
    assert endings == {True, False}


def test_a_kept_stop_string_holds_nothing_back_and_ends_the_text():
    matcher = StopMatcher(["abc", "x"], keep=True)
    assert [matcher.feed(piece) for piece in ("1a", "b", "cx2")] == ["1a", "b", "c"]
    assert (matcher.matched, matcher.flush()) == ("abc", "")


def test_a_long_held_tail_is_not_searched_again_for_each_piece():
    class Counted(str):
        def startswith(self, text):
            comparisons.append(text)
            return super().startswith(text)

    comparisons = []
    matcher = StopMatcher(["a" * 999 + "b", Counted("ab".ljust(1000, "x"))])
    assert "".join(map(matcher.feed, "a" * 2000)) == "a" * 1001
    assert len(comparisons) <= 2 * 2000

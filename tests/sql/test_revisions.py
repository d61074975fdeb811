"""The rules by which revisions follow from notes, against a model of a database."""

from collections import Counter

from hypothesis import example, given, settings
from hypothesis import strategies as st

from pyamqprpc.sql._revisions import ALL, Counts

KEYS = "abc"
keys = st.sampled_from(KEYS)
relays = st.sampled_from([1, 2])
steps = st.one_of(
    st.tuples(st.sampled_from(["write", "delete"]), keys),
    st.tuples(st.just("read"), relays, st.sets(keys, min_size=1)),
    st.tuples(st.just("read_and_fold_the_earlier"), relays, st.sets(keys, min_size=1)),
    st.tuples(st.just("fold"), relays),
    st.tuples(st.just("rewrite")),
)


class Model:
    """The key a exists from before the triggers. A state is the number of its commit."""

    def __init__(self):
        self.states = {"a": 0}
        self.commits = 0
        self.notes = Counter()
        self.bases = {}
        self.floor = 0
        self.shift = 0
        self.folds = 0
        self.in_hand = {}
        self.sent = {"a": (0, 0)}

    def counts(self, keys):
        bases = {key: base for key, base in self.bases.items() if key in keys}
        notes = {key: self.notes[key] for key in [ALL, *keys]}
        return Counts(self.folds, self.floor, self.shift, bases, notes)

    def fetch(self, keys=KEYS):
        counts = self.counts(keys)
        return {key: (counts.revision(key), self.states[key]) for key in keys if key in self.states}

    def write(self, key):
        self.commits += 1
        self.states[key] = self.commits
        self.notes[key] += 1

    def delete(self, key):
        self.states.pop(key, None)
        self.notes[key] += 1

    def rewrite(self):
        """Change every row with a single note, as a truncation and reload does."""
        self.commits += 1
        self.states = dict.fromkeys(self.states, self.commits)
        self.notes[ALL] += 1

    def read(self, relay, keys):
        """A batch shares the fold of those that the relay has in hand, unless that one is void."""
        counts = self.counts([key for key in keys if self.notes[key]])
        unfolded, sent = self.in_hand.get(relay, (None, {}))
        is_shared = unfolded and counts.is_before(unfolded)
        if is_shared:
            counts = counts.since(unfolded)
        noted = counts.notes.keys() - {ALL}
        found = self.fetch(noted)
        fold = counts.fold(found, noted - found.keys())
        if is_shared:
            self.in_hand[relay] = unfolded.followed_by(fold), sent | found
        else:
            self.in_hand[relay] = fold, found

    def read_and_fold_the_earlier(self, relay, keys):
        earlier, sent = self.in_hand.get(relay, (None, {}))
        self.read(relay, keys)
        both, found = self.in_hand[relay]
        if earlier and earlier.number == both.number and earlier.keeps_revisions:
            self.in_hand[relay] = earlier, sent
            self.fold(relay)
            self.in_hand[relay] = both.rest_after(earlier), found

    def fold(self, relay):
        fold, found = self.in_hand.pop(relay, (None, None))
        if fold and fold.number == self.folds + 1:
            self.folds = fold.number
            self.floor = fold.floor
            self.shift = fold.shift
            self.notes.subtract(fold.notes)
            self.bases = {k: v for k, v in (self.bases | fold.bases).items() if k not in fold.gone}
            self.sent = {k: v for k, v in (self.sent | found).items() if k not in fold.gone}
            if ALL in fold.notes:  # Watchers resync.
                self.sent = self.fetch()


# The delete has raised the floor of the relay's fold, though the id is no longer gone.
GONE_AND_BACK = [
    ("delete", "a"),
    ("read", 1, "a"),
    ("write", "a"),
    ("write", "c"),
    ("read", 1, "a"),
    ("read_and_fold_the_earlier", 1, "ac"),
]


@settings(max_examples=200)
@example(GONE_AND_BACK)
@given(st.lists(steps, min_size=15, max_size=40))
def test_revisions_rise_with_each_state_and_rest_at_what_was_sent(steps):
    model = Model()
    seen = model.fetch()
    for name, *args in [*steps, ("read", 1, KEYS), ("fold", 1)]:
        getattr(model, name)(*args)
        for key, (revision, state) in model.fetch().items():
            if key in seen:
                assert revision >= seen[key][0] + (state != seen[key][1])
            seen[key] = revision, state
            assert model.notes[key] >= 0
            assert model.notes[key] or model.notes[ALL] or model.sent[key] == (revision, state)
    assert model.sent == model.fetch()
    assert not +model.notes
    assert model.bases.keys() <= model.states.keys()

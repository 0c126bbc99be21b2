"""The inner loops of beam search, which Numba compiles on first use and keeps on disk.

They share one file because Numba renews what it keeps only when a function's own file changes.
Arguments are cast to np.int64 in places, since a literal would have its callee compiled a second time.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.compiling import compiled
from deepspeech_tf.decoding.lm.ngrams import MAX_ORDER

UNKNOWN_LOG_PROB = -1000.0  # DeepSpeech's, for a word that the model lacks
MOST_LETTER_SCORE = 2.0  # of a letter whose pair is rare. The bound lets the search skip hopeless labels

# A label sequence in the beam. Scores are natural logarithms, and include the language model's.
PREFIX = np.dtype(
    [
        ("score", np.float64),
        ("blank_score", np.float64),  # the part of `score` from paths that end with a blank
        ("label_score", np.float64),  # and from those that end with `label`
        ("bonus", np.float64),  # what the language model added for `label`
        ("next_bonus", np.float64),  # what it would add for `next_word`; kept since look-ups are slow
        ("spelt", np.float64),  # the letters' model's log probability of the unfinished word
        ("key", np.int64),  # a hash of the labels
        ("parent_key", np.int64),  # and of all but the last
        ("label", np.int32),
        ("state", np.int32),  # in the lexicon; -1 within a word that it lacks
        ("shape", np.int32),  # the row of Speller.shapes
        ("hot_state", np.int32),
        ("step", np.int32),  # the index of its last STEP
        ("next_word", np.int32),
        ("context", np.int32, MAX_ORDER - 1),  # the last words, latest first; -1 where there are no more
        ("letters", np.int32, MAX_ORDER - 1),  # the last letters, likewise
    ],
    align=True,
)
# Prefixes share their history as a tree of steps. A step comes after its parent; step 0 is the root.
STEP = np.dtype([("parent", np.int32), ("label", np.int32), ("frame", np.int64)])


class LanguageModel(NamedTuple):
    blocks: np.ndarray  # see KenlmBinary
    tables: np.ndarray
    alpha: float
    beta: float


class Speller(NamedTuple):
    """What lets the search leave the lexicon. `shapes` is empty for a closed vocabulary."""

    letters: LanguageModel
    pairs: LanguageModel  # of two letters; its alpha is the share of it that is divided out, which may be 0
    numbers: np.ndarray  # [labels]: each one's number in both models
    shapes: np.ndarray  # [shapes, labels] -> the next shape. A word starts and ends at 0, and -1 forbids the label
    unknown: float  # ln of the letters' model's share in a word's probability


class HotWords(NamedTuple):
    """An automaton that finds them in the labels. It has one state if there are none."""

    columns: np.ndarray  # [labels] -> a column of `targets`
    targets: np.ndarray  # [states, columns]
    earned: np.ndarray  # [states]: the boost of the words that end here
    lent: np.ndarray  # [states]: a share of the boost of a word that has begun, which keeps it in the beam


class Scoring(NamedTuple):
    """All that judges a label sequence, besides the network."""

    first_arcs: np.ndarray  # see Lexicon
    arcs: np.ndarray
    words: LanguageModel
    speller: Speller
    hot: HotWords
    space: int  # -1 if the alphabet has none
    most_label_bonus: float  # that a label can get without ending a word
    least_log_prob: float  # a label that is less likely in a frame is not tried there
    margin: float  # a prefix that is so far behind the best leaves the beam
    temperature: float  # at which the alignments of a prefix are summed


@compiled
def _bits(blocks: np.ndarray, at: int, width: int) -> Any:
    if width == 0:
        return 0
    shift = np.uint64(at & 63)
    value = blocks[at >> 6] >> shift
    if (at & 63) + width > 64:
        value |= blocks[(at >> 6) + 1] << (np.uint64(64) - shift)
    spare = np.uint64(64 - width)
    return np.int64(value << spare >> spare)


@compiled
def _weight(blocks: np.ndarray, at: int, width: int, bins: int) -> Any:
    value = _bits(blocks, at, width)
    if bins:
        value = _bits(blocks, bins + 32 * value, 32)
    elif width == 31:  # a log probability, stored without its sign
        value |= 1 << 31
    return np.float64(np.uint32(value).view(np.float32))


@compiled
def _first_extension(blocks: np.ndarray, table: Any, entry: int) -> int:
    low, high = 0, table.high_entries
    while high - low > 1:
        middle = (low + high) >> 1
        if np.int64(blocks[table.high_start + middle]) <= entry:
            low = middle
        else:
            high = middle
    at = table.start + entry * table.entry_bits + table.next_at
    return (low << table.next_bits) | _bits(blocks, at, table.next_bits)


@compiled
def _extend_left(model: LanguageModel, length: int, entry: int, key: int, word: int) -> tuple[Any, Any]:
    """The n-gram that puts `word` before one of `length` words: its entry or -1, and its hash."""
    blocks, table = model.blocks, model.tables[length]
    if table.key_bits == 64:  # hash tables with linear probing, and KenLM's two multipliers
        hashed = np.uint64(key) * np.uint64(8978948897894561157)
        hashed ^= np.uint64(word + 1) * np.uint64(17894857484156487943)
        place = np.int64(hashed % np.uint64(table.entries))
        for _ in range(table.entries):
            stored = _bits(blocks, table.start + place * table.entry_bits, table.key_bits)
            if stored == np.int64(hashed):
                return place, stored
            if stored == 0:
                break
            place = np.int64((place + 1) % table.entries)
        return -1, key
    low = _first_extension(blocks, model.tables[length - 1], entry)
    # The bound keeps a damaged file from sending a read outside it.
    high = min(_first_extension(blocks, model.tables[length - 1], entry + 1), table.entries)
    while low < high:
        middle = (low + high) >> 1
        stored = _bits(blocks, table.start + middle * table.entry_bits, table.key_bits)
        if stored == word:
            return middle, key
        if stored < word:
            low = middle + 1
        else:
            high = middle
    return -1, key


@compiled
def _log_prob(model: LanguageModel, context: np.ndarray, word: int) -> float:
    """ln P(word | context)."""
    order = len(model.tables)
    matched, entry, key = np.int64(1), np.int64(word), np.int64(word)
    while matched < order and context[matched - 1] >= 0:
        longer, key = _extend_left(model, matched, entry, key, context[matched - 1])
        if longer < 0:
            break
        matched, entry = matched + 1, longer
    table = model.tables[matched - 1]
    at = table.start + entry * table.entry_bits
    log_prob = _weight(model.blocks, at + table.prob_at, table.prob_bits, table.prob_bins)

    # Each context that is too long to have been followed by the word charges its back-off weight.
    entry = key = np.int64(context[0])
    for length in range(1, order if matched < order else 0):
        if context[length - 1] < 0:
            break
        if length > 1:
            entry, key = _extend_left(model, length - 1, entry, key, context[length - 1])
            if entry < 0:
                break
        if length >= matched:
            table = model.tables[length - 1]
            at = table.start + entry * table.entry_bits
            log_prob += _weight(model.blocks, at + table.backoff_at, table.backoff_bits, table.backoff_bins)
    return min(log_prob, 0.0) * math.log(10) if math.isfinite(log_prob) else UNKNOWN_LOG_PROB


@compiled
def word_bonus(model: LanguageModel, context: np.ndarray, word: int) -> float:
    """alpha x ln P(word | context) + beta."""
    return model.alpha * (_log_prob(model, context, word) if word else UNKNOWN_LOG_PROB) + model.beta


@compiled
def has_ngram(model: LanguageModel, words: np.ndarray) -> bool:
    """Does the model list this n-gram itself, so that it need not back off?"""
    entry = key = np.int64(words[-1])
    for length in range(1, len(words)):
        entry, key = _extend_left(model, length, entry, key, words[-1 - length])
        if entry < 0:
            return False
    return True


@compiled
def _log_add(one: float, other: float, temperature: float) -> float:
    larger, smaller = max(one, other), min(one, other)
    if smaller <= larger - 30:
        return larger
    return larger + temperature * math.log1p(math.exp((smaller - larger) / temperature))


@compiled
def _child_key(key: int, label: int) -> Any:
    mixed = (np.uint64(key) + np.uint64(label + 1)) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64(mixed ^ (mixed >> np.uint64(29)))


@compiled
def _slot(slots: np.ndarray, beam: np.ndarray, key: int) -> int:
    """Where in the hash table `slots` the prefix with this key is, or would go."""
    slot = key & (len(slots) - 1)
    while slots[slot] >= 0 and beam[slots[slot]].key != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@compiled
def _offer(heap: np.ndarray, size: int, score: float, bonus: float, source: int, arc: int) -> int:
    """Put a candidate in a heap with the worst on top, which it replaces if the heap is full."""
    if size < len(heap):
        place = size
        size += 1
        while place and heap[(place - 1) >> 1].score > score:
            heap[place] = heap[(place - 1) >> 1]
            place = (place - 1) >> 1
    else:
        place = 0
        while 2 * place + 1 < size:
            child = 2 * place + 1
            if child + 1 < size and heap[child + 1].score < heap[child].score:
                child += 1
            if heap[child].score >= score:
                break
            heap[place] = heap[child]
            place = child
    candidate = heap[place]
    candidate.score, candidate.bonus, candidate.source, candidate.arc = score, bonus, source, arc
    return size


class Workspace(NamedTuple):
    """Room for one frame's work. Only the caches outlast the frame."""

    stayed: np.ndarray  # each prefix after the frame, if it gains no label
    heap: np.ndarray  # the best candidates: a prefix, and the arc or label that it takes, or -1
    slots: np.ndarray
    labels: np.ndarray  # those that are worth trying
    word_cache: np.ndarray  # most prefixes end alike, and so ask the models the same
    letter_cache: np.ndarray
    pair_cache: np.ndarray

    @classmethod
    def of(cls, width: int, labels: int) -> "Workspace":
        candidate = [("score", np.float64), ("bonus", np.float64), ("source", np.int32), ("arc", np.int32)]
        slots = np.empty(4 << width.bit_length(), np.int32)
        caches = np.zeros((3, 1024), [("key", np.int64), ("log_prob", np.float64)])
        return cls(np.empty(2 * width, PREFIX), np.empty(width, candidate), slots, np.empty(labels, np.int32), *caches)


@compiled
def _cached_log_prob(cache: np.ndarray, model: LanguageModel, context: np.ndarray, word: int) -> float:
    key = _child_key(np.int64(1 << 40), word)
    for place in range(len(model.tables) - 1):
        key = _child_key(key, context[place])
    entry = cache[key & (len(cache) - 1)]
    if entry.key != key:
        entry.key, entry.log_prob = key, _log_prob(model, context, word)
    return entry.log_prob


@compiled
def _push(context: np.ndarray, word: int) -> None:
    for place in range(len(context) - 1, 0, -1):
        context[place] = context[place - 1]
    context[0] = word


@compiled
def _follow(prefix: Any, label: int, scoring: Scoring, work: Workspace) -> float:
    """Move the prefix's states past `label`. Returns its bonus, which is -inf if it may not follow.

    With a speller, a word adds alpha x ln (P(word | earlier words) + share x P(its letters | earlier letters)) + beta,
    and each letter adds the letters' own alpha x ln P + beta. The letters of an unfinished word stand in for it.
    Both alphas also divide out a share of the probability of each pair of letters.
    """
    hot, words, speller = scoring.hot, scoring.words, scoring.speller
    before, prefix.hot_state = prefix.hot_state, hot.targets[prefix.hot_state, hot.columns[label]]
    bonus = hot.earned[prefix.hot_state] + hot.lent[prefix.hot_state] - hot.lent[before]
    state, word = np.int32(-1), np.int32(-1)
    if prefix.state >= 0:
        for number in range(scoring.first_arcs[prefix.state], scoring.first_arcs[prefix.state + 1]):
            if scoring.arcs[number].label == label:
                state, word = scoring.arcs[number].target, scoring.arcs[number].word
                break
    if not len(speller.shapes):
        prefix.state = state
        if word >= 0:
            bonus += word_bonus(words, prefix.context, word)
            _push(prefix.context, word)
        return bonus if state >= 0 else -math.inf
    if label == scoring.space and prefix.shape == 0 and word <= 0:  # it ends no word, so the network decides
        return bonus
    prefix.state, prefix.shape = state, speller.shapes[prefix.shape, label]
    if prefix.shape < 0:
        return -math.inf

    letters, letter = speller.letters, speller.numbers[label]
    log_prob = _cached_log_prob(work.letter_cache, letters, prefix.letters, letter)
    prefix.spelt += log_prob
    if speller.pairs.alpha:
        log_prob -= speller.pairs.alpha * _cached_log_prob(work.pair_cache, speller.pairs, prefix.letters, letter)
    bonus += (words.alpha + letters.alpha) * min(log_prob, MOST_LETTER_SCORE) + letters.beta
    _push(prefix.letters, letter)
    if prefix.shape == 0:
        # The share falls as the earlier words make a known word likelier, as the probability of <unk> does.
        table = words.tables[0]
        alone = _weight(words.blocks, table.start, table.prob_bits, table.prob_bins) * math.log(10)
        gain = speller.unknown + _cached_log_prob(work.word_cache, words, prefix.context, np.int32(0)) - alone
        if word > 0:
            listed = _cached_log_prob(work.word_cache, words, prefix.context, word)
            gain = _log_add(gain, listed - prefix.spelt, np.float64(1))
        bonus += words.alpha * gain + words.beta
        _push(prefix.context, word if word > 0 else np.int32(0))
        prefix.state, prefix.spelt = 0, 0.0
    return bonus


@compiled
def follow_labels(prefixes: np.ndarray, labels: np.ndarray, scoring: Scoring, work: Workspace) -> None:
    """From `prefixes[0]`, give each later one the states and the bonus after one more of `labels`."""
    for index in range(len(labels)):
        prefixes[index + 1] = prefixes[index]
        prefixes[index + 1].bonus = _follow(prefixes[index + 1], labels[index], scoring, work)


@compiled
def _goes_by_labels(scoring: Scoring) -> bool:
    """If not, only the lexicon's arcs need be tried, which is faster."""
    return len(scoring.speller.shapes) > 0 or len(scoring.hot.targets) > 1


@compiled
def _offer_labels(
    log_probs: np.ndarray, labels: np.ndarray, beam: np.ndarray, chosen: int, least: float, scoring: Scoring,
    work: Workspace,
) -> int:  # fmt: skip
    """Offer each prefix with each of `labels` after it, if that scores above `least`."""
    heap, shapes, trial = work.heap, scoring.speller.shapes, len(work.heap)
    worst = heap[0].score if chosen == len(heap) else least
    for index in range(len(beam) - 1, -1, -1):  # a heap's better half is at its end
        old = beam[index]
        for label in labels:
            score = (old.blank_score if label == old.label else old.score) + log_probs[label]
            ends_word = len(shapes) > 0 and shapes[old.shape, label] == 0
            if score + scoring.most_label_bonus <= worst and not ends_word:
                continue
            if work.slots[_slot(work.slots, beam, _child_key(old.key, label))] < 0:
                work.stayed[trial] = beam[index]
                bonus = _follow(work.stayed[trial], label, scoring, work)
                if score + bonus > worst:
                    chosen = _offer(heap, chosen, score + bonus, bonus, index, np.int64(label))
                    worst = heap[0].score if chosen == len(heap) else least
    return chosen


@compiled
def _offer_arcs(
    log_probs: np.ndarray, likeliest: float, beam: np.ndarray, chosen: int, scoring: Scoring, work: Workspace
) -> int:
    """Offer each prefix with each arc that leaves its state. The language model is asked only if it could matter."""
    heap, slots, model = work.heap, work.slots, scoring.words
    worst = heap[0].score if chosen == len(heap) else -math.inf
    for index in range(len(beam) - 1, -1, -1):
        old = beam[index]
        if old.score + likeliest + scoring.most_label_bonus <= worst:
            continue
        for number in range(scoring.first_arcs[old.state], scoring.first_arcs[old.state + 1]):
            arc = scoring.arcs[number]
            score = (old.blank_score if arc.label == old.label else old.score) + log_probs[arc.label]
            bonus = model.beta if arc.word >= 0 else 0.0
            if score + bonus <= worst or slots[_slot(slots, beam, _child_key(old.key, arc.label))] >= 0:
                continue
            if arc.word >= 0:
                stayed = work.stayed[index]
                if stayed.next_word != arc.word:
                    stayed.next_word, stayed.next_bonus = arc.word, word_bonus(model, old.context, arc.word)
                bonus = stayed.next_bonus
            if score + bonus > worst:
                chosen = _offer(heap, chosen, score + bonus, bonus, index, np.int64(number))
                worst = heap[0].score if chosen == len(heap) else -math.inf
    return chosen


@compiled
def _add_step(steps: np.ndarray, index: int, parent: int, label: int, frame: int) -> int:
    step = steps[index]
    step.parent, step.label, step.frame = parent, label, frame
    return index


@compiled
def advance(
    log_probs: np.ndarray,
    first_frame: int,
    beam: np.ndarray,
    size: int,
    steps: np.ndarray,
    used: int,
    scoring: Scoring,
    work: Workspace,
) -> tuple[int, int]:
    """Take `beam[:size]` through log_probs [frames, classes]. Returns the new `size` and `used`.

    `steps[:used]` is the history, and needs room for two more steps per frame and place in the beam.
    """
    heap, slots, width = work.heap, work.slots, len(beam)
    by_labels = _goes_by_labels(scoring)
    for row in range(len(log_probs)):
        frame, blank = first_frame + row, log_probs.shape[1] - 1
        likeliest, tried = -math.inf, 0
        for label in range(blank):
            likeliest = max(likeliest, log_probs[row, label])
            if log_probs[row, label] >= scoring.least_log_prob:
                work.labels[tried] = label
                tried += 1
        if not tried:
            for index in range(size):
                old = beam[index]
                old.score = old.blank_score = old.score + log_probs[row, blank]
                old.label_score = -math.inf
            continue
        for slot in range(len(slots)):
            slots[slot] = -1
        for index in range(size):
            slots[_slot(slots, beam, beam[index].key)] = index

        # A prefix stays by a blank or by repeating its label, and is reached again from its parent.
        best = -math.inf
        for index in range(size):
            work.stayed[index] = beam[index]
            old, new = beam[index], work.stayed[index]
            new.blank_score = old.score + log_probs[row, blank]
            if old.label >= 0:
                new.label_score = old.label_score + log_probs[row, old.label]
                source = slots[_slot(slots, beam, old.parent_key)]
                if source >= 0:
                    parent = beam[source]
                    arriving = parent.blank_score if parent.label == old.label else parent.score
                    arriving += log_probs[row, old.label] + old.bonus
                    if arriving > max(new.blank_score, new.label_score):  # the label is likelier to be here
                        new.step = _add_step(steps, used, parent.step, old.label, frame)
                        used += 1
                    new.label_score = _log_add(new.label_score, arriving, scoring.temperature)
            new.score = _log_add(new.blank_score, new.label_score, scoring.temperature)
            best = max(best, new.score)
        chosen, least = np.int64(0), best - scoring.margin
        for index in range(size):
            if work.stayed[index].score >= least:
                chosen = _offer(heap, chosen, work.stayed[index].score, 0.0, index, np.int64(-1))
        if by_labels:
            chosen = _offer_labels(log_probs[row], work.labels[:tried], beam[:size], chosen, least, scoring, work)
        else:
            chosen = _offer_arcs(log_probs[row], likeliest, beam[:size], chosen, scoring, work)

        for index in range(chosen):
            candidate = heap[index]
            work.stayed[width + index] = work.stayed[candidate.source]
            if candidate.arc >= 0:
                new = work.stayed[width + index]
                if by_labels:
                    new.label = candidate.arc
                    _follow(new, new.label, scoring, work)
                else:
                    arc = scoring.arcs[candidate.arc]
                    new.label, new.state = arc.label, arc.target
                    if arc.word >= 0:
                        _push(new.context, arc.word)
                new.score = new.label_score = candidate.score
                new.blank_score, new.bonus, new.next_word = -math.inf, candidate.bonus, -1
                new.parent_key, new.key = new.key, _child_key(new.key, new.label)
                new.step = _add_step(steps, used, beam[candidate.source].step, new.label, frame)
                used += 1
        size = int(chosen)
        for index in range(size):
            beam[index] = work.stayed[width + index]
    return size, used


@compiled
def best_ending(beam: np.ndarray, scoring: Scoring, work: Workspace) -> tuple[int, float]:
    """The index and score of the best prefix, once each unfinished word is scored as it stands."""
    best, best_score = 0, -math.inf
    for index in range(len(beam)):
        work.stayed[0] = beam[index]
        prefix = work.stayed[0]
        score, is_unfinished = prefix.score, prefix.state != 0 or prefix.shape != 0
        if is_unfinished and scoring.space >= 0:
            bonus = _follow(prefix, np.int32(scoring.space), scoring, work)
            score += bonus if bonus > -math.inf else word_bonus(scoring.words, prefix.context, np.int32(0))
        elif scoring.space >= 0 and prefix.label != scoring.space:  # a hot word ends here too
            score += scoring.hot.earned[scoring.hot.targets[prefix.hot_state, scoring.hot.columns[scoring.space]]]
        score -= scoring.hot.lent[prefix.hot_state]
        if score > best_score:
            best, best_score = index, score
    return best, best_score


@compiled
def keep_descendants(steps: np.ndarray, root: int, beam: np.ndarray, marks: np.ndarray) -> tuple[int, int]:
    """Make step `root` the root, drop the prefixes that do not pass through it, and drop unused steps.

    `marks` is a zero for each step. Returns how many prefixes and steps are left, at the arrays' starts.
    """
    below, needed = 1, 2
    marks[root] = below
    for index in range(root + 1, len(steps)):
        marks[index] = marks[steps[index].parent]
    size = 0
    for index in range(len(beam)):
        if marks[beam[index].step]:
            marks[beam[index].step] = needed
            beam[size] = beam[index]
            size += 1
    for index in range(len(steps) - 1, root, -1):
        if marks[index] == needed:
            marks[steps[index].parent] = needed

    marks[root], used = 0, 1  # from here on, a needed step's mark becomes its new index
    for index in range(root + 1, len(steps)):
        if marks[index] == needed:
            steps[used] = steps[index]
            steps[used].parent = marks[steps[used].parent]
            marks[index] = used
            used += 1
    for index in range(size):
        beam[index].step = marks[beam[index].step]
    return size, used

from hypothesis import given
from hypothesis import strategies as st

from service.engine.pages import PAGE_SIZE, SCRATCH_PAGE, PagePool
from service.engine.scheduler import Scheduler, Sequence

prompts = st.builds(
    lambda family, length: [family] * length, st.integers(0, 2), st.integers(1, 5 * PAGE_SIZE)
)


class Guessing(Sequence):
    def guess(self, limit):
        return [9] * min(limit, len(self.tokens) % 5)


@given(
    st.lists(st.tuples(prompts, st.none() | prompts, st.integers(1, 40)), min_size=1, max_size=8),
    st.integers(13, 30),
    st.integers(1, 5),
    st.integers(1, 50),
)
def test_every_sequence_finishes_on_its_own_keys_and_returns_its_pages(jobs, pages, running, chunk):
    scheduler, slots, lengths = Scheduler(PagePool(pages), running, chunk, free_rows=8), {}, {}
    for prompt, instruction, new in jobs:
        sequence = Guessing(prompt, instruction=instruction)
        sequence.length, lengths[sequence] = len(prompt) + new - 1, len(prompt) + new
    scheduler.waiting += lengths

    def slot(text, position):
        return text.pages[position // PAGE_SIZE], position % PAGE_SIZE

    def key(text, position):
        """What a position's KV depends on: from the boundary on, that includes the request."""
        own = position >= getattr(text, "boundary", len(text.tokens))
        return text.tokens[0], position, text if own else None

    while scheduler.waiting or scheduler.running:
        step = scheduler.schedule()
        assert 0 < len(step) <= running
        counts = [(len(work.reading), work.stop - work.start - len(work.draft)) for work in step]
        assert sum(read + own * (own > 1) for read, own in counts) <= chunk
        for work in step:
            sequence = work.sequence
            for text, positions in (
                (sequence.instruction, work.reading),
                (sequence, range(work.start, work.stop)),
            ):
                slots |= {slot(text, position): key(text, position) for position in positions}
        for work in step:
            sequence, instruction = work.sequence, work.sequence.instruction
            seen = len(instruction.tokens) if work.stop > work.start else work.reading.stop
            for text, stop in ((sequence, work.stop), (instruction, seen)):
                assert all(slots[slot(text, p)] == key(text, p) for p in range(stop))
            if work.stop > work.start and work.stop >= len(sequence.tokens):
                sequence.tokens += [9] * (1 + len(work.draft) // 2)
                sequence.computed = len(sequence.tokens) - 1
            if len(sequence.tokens) >= lengths[sequence]:
                scheduler.remove(sequence)
    assert all(len(sequence.tokens) == length for sequence, length in lengths.items())
    assert scheduler.pool.available == pages


def test_a_long_prompt_does_not_stall_decoding():
    scheduler = Scheduler(PagePool(100), 8, 32)
    decoding, long = Sequence([1]), Sequence([2] * 500)
    scheduler.waiting += [long, decoding]
    while decoding not in scheduler.running:
        scheduler.schedule()
    scheduler.remove(long)
    scheduler.waiting.append(Sequence([3] * 500))
    for _ in range(5):
        decoding.tokens.append(1)
        assert [work.stop - work.start for work in scheduler.schedule()] == [1, 32]


def test_the_least_recently_used_prefix_is_evicted_tail_first():
    pool = PagePool(4)
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        pages, _ = pool.acquire(2, keys)
        for page, key in zip(pages, keys, strict=True):
            pool.publish(page, key)
        pool.release(pages)
    pool.release(pool.acquire(1)[0])
    assert pool.acquire(2, [b"b1", b"b2"])[1] == 2
    assert pool.acquire(2, [b"a1", b"a2"])[1] == 1
    assert pool.acquire(1) is None


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 5), st.booleans()), max_size=40))
def test_a_page_is_shared_only_under_its_key_and_none_is_lost(actions):
    pool, held, written = PagePool(10), [], {}
    for family, count, release in actions:
        if release and held:
            pool.release(held.pop(count % len(held)))
            continue
        keys, in_use = [f"{family}{n}".encode() for n in range(count - 1)], set().union(*held)
        if (acquired := pool.acquire(count, keys)) is None:
            assert count > pool.available == 10 - len(in_use)
            continue
        pages, hits = acquired
        assert [written[page] for page in pages[:hits]] == keys[:hits]
        assert len({*pages[hits:]} - in_use - {*pages[:hits], SCRATCH_PAGE}) == count - hits
        for page, key in zip(pages, [*keys, None], strict=True):
            written[page] = key
            if key:
                pool.publish(page, key)
        held.append(pages)
        assert pool.available == 10 - len(in_use.union(pages))
    for pages in held:
        pool.release(pages)
    assert sorted(pool.acquire(10)[0]) == list(range(1, 11))

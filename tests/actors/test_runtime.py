import pytest
import trio
import trio.testing

from actors.runtime import Closed, Died, Full, mailbox


async def test_an_actor_reads_what_is_left_when_its_last_handle_closes():
    handle, inbox = mailbox(4)
    with handle.clone() as other:
        with handle:
            await handle.tell(1)
        other.try_tell(2)
    with inbox:
        assert [message async for message in inbox] == [1, 2]


async def test_a_full_inbox_refuses_try_tell_and_a_cancelled_tell_sends_nothing(autojump_clock):
    handle, inbox = mailbox(1)
    with handle:
        handle.try_tell(1)
        with pytest.raises(Full):
            handle.try_tell(2)
        with trio.move_on_after(1):
            await handle.tell(3)
    assert [message async for message in inbox] == [1]


async def test_an_ended_actor_is_closed_to_every_kind_of_message():
    handle, inbox = mailbox(1)
    with inbox:
        pass
    with pytest.raises(Closed):
        handle.try_tell(1)
    with pytest.raises(Closed):
        await handle.tell(1)
    with pytest.raises(Closed):
        await handle.ask(lambda reply: reply)


async def test_a_dying_actor_leaves_no_asker_waiting():
    handle, inbox = mailbox(3)
    outcomes = []

    async def ask():
        try:
            outcomes.append(await handle.clone().ask(lambda reply: reply))
        except (Died, Closed) as error:
            outcomes.append(type(error))

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(ask)
        await trio.testing.wait_all_tasks_blocked()
        with inbox:
            (await anext(aiter(inbox))).send(None)
    # One was answered, two were in the inbox, and one was still waiting for room.
    assert [outcomes.count(outcome) for outcome in (None, Died, Closed)] == [1, 2, 1]


async def test_a_reply_to_an_asker_who_gave_up_does_no_harm(autojump_clock):
    handle, inbox = mailbox(1)
    with trio.move_on_after(1):
        await handle.ask(lambda reply: reply)
    (await anext(aiter(inbox))).send(1)


async def test_a_cancelled_read_loses_nothing_whether_or_not_a_message_waits(autojump_clock):
    handle, inbox = mailbox(1)
    with trio.move_on_after(1):
        await anext(inbox)
    handle.try_tell(1)
    with trio.CancelScope() as scope:
        scope.cancel()
        await anext(inbox)
    assert await anext(inbox) == 1


async def test_tells_that_wait_for_room_all_arrive_and_the_last_close_wakes_the_actor():
    handle, inbox = mailbox(2)

    async def tell(own, message):
        with own:
            await own.tell(message)
            await trio.testing.wait_all_tasks_blocked()

    async with trio.open_nursery() as nursery:
        with handle:
            for message in range(7):
                nursery.start_soon(tell, handle.clone(), message)
        assert sorted([message async for message in inbox]) == list(range(7))

"""A worker's `threads` slots: which batch has each one, and who may borrow it.

These rules keep two batches from using the model at once:

- A slot is free again only when every batch that holds it has really stopped.
- A batch that waits for a method of its own service lends that method its slot. A slot has one
  borrower at a time, which may lend it on.
- The batches of a method that overlaps them count as one, which holds its slot until the last ends.
  So only one of them lends it at a time.
- The lender is not woken, even if its caller has left, until it has its slot back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from corkserve.dispatcher import Batch

# The batch that took it, then each borrower. Only the last may use it.
_Slot = list[Batch | None]


class Loan:
    """The offer of a batch's slot to a method that it calls. It is open while the batch waits.

    With no `lender`, the caller is a thread that the user started. A method may be waiting for that
    thread, so the method that it calls runs even if no slot is free.
    """

    def __init__(self, lender: Batch | None, passes_on: Hashable = None) -> None:
        self.lender = lender
        self.passes_on = passes_on  # A lender with no slot offers what this borrower is offered.
        self.is_open = True

    def open(self) -> None:
        self.is_open = True

    def close(self) -> None:
        self.is_open = False


class SlotPool:
    """The slots of one worker. A borrower is whatever key the loans were offered to."""

    def __init__(self, count: int) -> None:
        self.count = self.free = count
        self.offers: dict[Hashable, list[Loan]] = {}  # By borrower.
        self._slots: dict[Batch, _Slot] = {}
        # By method: the batches that share its slot, each with a `_Slot` of its own to lend.
        self.sharers: dict[Hashable, dict[Batch, _Slot]] = {}
        self._shared: dict[int, tuple[Hashable, Batch]] = {}  # The way back, by the `_Slot`'s id.
        self._waiting_lenders: list[tuple[Batch, Callable[[], object]]] = []

    def is_held_by(self, batch: Batch) -> bool:
        """Any thread may ask."""
        return batch in self._slots

    def held_by_tasks(self) -> set[Hashable]:
        """A key for each slot that a batch of tasks has. That of a shared slot is its method."""
        slots = (id(slot) for batch, slot in self._slots.items() if batch.pieces[0][0].is_task)
        return {self._shared[slot][0] if slot in self._shared else slot for slot in slots}

    def offer(self, loan: Loan, borrower: Hashable) -> None:
        self.offers.setdefault(borrower, []).append(loan)

    def withdraw(self, loan: Loan, borrower: Hashable) -> None:
        self.offers[borrower].remove(loan)
        if not self.offers[borrower]:
            del self.offers[borrower]

    def can_borrow(self, borrower: Hashable) -> bool:
        return self._offered_slot(borrower) is not None

    def take(self, batch: Batch, borrower: Hashable) -> bool:
        """Give `batch` a lent slot, or else a free one. False if there is neither."""
        slot = self._offered_slot(borrower) if self.offers else None
        if self.free and (slot is None or slot[0] is None):
            self.free -= 1
            self._slots[batch] = [batch]
        elif slot is None:
            return False
        else:
            slot.append(batch)
            self._slots[batch] = slot
        return True

    def share(self, batch: Batch, method: Hashable) -> None:
        """Give `batch` a lent slot, or else a place in its method's. There is one or the other."""
        if self.offers and (lent := self._offered_slot(method)) is not None:
            lent.append(batch)
            self._slots[batch] = lent
            return
        slot: _Slot = [batch]
        self._slots[batch] = slot
        self._shared[id(slot)] = method, batch
        self.free -= method not in self.sharers
        self.sharers.setdefault(method, {})[batch] = slot

    def release(self, batch: Batch) -> None:
        """Does nothing if `batch` has no slot."""
        if (slot := self._slots.pop(batch, None)) is not None:
            slot.remove(batch)
            if not slot:
                self.free += self._leave_shared(slot) if self._shared else 1
            if self._waiting_lenders:
                waiting, self._waiting_lenders = self._waiting_lenders, []
                for lender, wake in waiting:
                    self.when_returned(lender, wake)

    def when_returned(self, lender: Batch | None, wake: Callable[[], object]) -> None:
        """Call `wake` once no borrower has the lender's slot."""
        if lender in self._slots and self._slots[lender][-1] is not lender:
            self._waiting_lenders.append((lender, wake))
        else:
            wake()

    def _leave_shared(self, slot: _Slot) -> bool:
        """Whether the worker's slot is now free."""
        if id(slot) in self._shared:
            method, batch = self._shared.pop(id(slot))
            del self.sharers[method][batch]
            if self.sharers[method]:
                return False
            del self.sharers[method]
        return True

    def _offered_slot(self, borrower: Hashable, seen: tuple[Hashable, ...] = ()) -> _Slot | None:
        if borrower in seen:
            return None
        for loan in self.offers.get(borrower, ()):
            if not loan.is_open:
                continue
            if loan.lender is None:
                return [None]  # An extra slot, which is never counted as free.
            if (slot := self._slots.get(loan.lender)) is None:
                if slot := self._offered_slot(loan.passes_on, (*seen, borrower)):
                    return slot
            elif slot[-1] is loan.lender and not self._is_lent_by_sharer(slot):
                return slot
        return None

    def _is_lent_by_sharer(self, slot: _Slot) -> bool:
        if id(slot) not in self._shared:
            return False
        sharers = self.sharers[self._shared[id(slot)][0]]
        return any(own is not slot and own[-1] is not batch for batch, own in sharers.items())

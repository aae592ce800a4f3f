"""The one training loop. It has no device branch and opens no file."""

from collections.abc import Callable, Sequence
from contextlib import closing

from seqtrain.train.calendar import Calendar
from seqtrain.train.feed import Feed
from seqtrain.train.ledger import Ledger
from seqtrain.train.run import Moment, Run
from seqtrain.train.stepper import Stepper

Hook = Callable[[Moment], None]


def train_until_stop(
    run: Run, feed: Feed, ledger: Ledger, calendar: Calendar, hooks: Sequence[Hook]
) -> Moment:
    """Returns the moment at which training stopped."""
    stepper = Stepper(run, ledger.capacity)
    while True:
        epoch = feed.current_epoch()
        stepper.rehearse(epoch.new_shapes)
        with closing(epoch.steps()) as steps:
            ledger.start_clock()
            for step in steps:
                figures = stepper.step(step.batches, epoch.share_before(run.progress.position))
                ledger.add(figures, epoch.number, epoch.share_before(step.end))
                moment = calendar.advance(epoch, step.end)
                for hook in hooks:  # each does its work when it is due
                    hook(moment)
                if moment.stops:
                    return moment
                if moment.validates or moment.saves:
                    ledger.start_clock()

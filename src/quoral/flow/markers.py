from quoral.flow.steps import START as START
from quoral.flow.steps import From as From

"""Each message in the error index is one that today's packages give."""

import error_causes
import error_index
import pytest


@pytest.mark.parametrize("message", error_index.CURRENT)
def test_the_message_is_current(message):
    said = error_causes.output_with(message, frames=0)
    assert all(part in said for part in message.split(" ... ")), said

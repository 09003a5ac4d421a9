import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.inputs.formats.text import START_TOKEN, prompt, read_text, windows
from tests.support.data import assert_same


@given(st.lists(st.text("ab \nß語", max_size=12), max_size=4), st.integers(2, 6))
def test_each_label_is_the_byte_after_its_input(passages, length):
    examples = windows(passages, length)
    tokens = [[byte + 1 for byte in passage.encode()] for passage in passages if passage]
    counted = examples.y != 0
    assert examples.y[counted].tolist() == [token for each in tokens for token in each]
    assert examples.x[counted].tolist() == [token for each in tokens for token in [START_TOKEN, *each[:-1]]]
    assert counted[:, 0].all()
    assert not examples.x[~counted].any()


def test_text_reads_alike_whichever_system_saved_it(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafe\u0301\xa0noir \r\n\r\nbye".encode())
    assert_same(read_text(tmp_path / "a.txt", 8), windows(["café noir\n", "bye\n"], 8))


def test_a_prompt_is_the_input_that_training_gave_the_same_text():
    np.testing.assert_array_equal(prompt("abc", 6), windows(["abcd"], 6).x[0])
    assert prompt("abcdef", 3).tolist() == [byte + 1 for byte in b"def"]

"""The op enum, the IR printer and the way to add an op, as docs/training-graph.md describes them."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from keras import layers as L

from pocketfed.core.errors import PocketfedError
from pocketfed.models.compiler.ir.arithmetic import matmul, relu
from pocketfed.models.compiler.ir.graph import Graph, Op, constant, placeholder
from pocketfed.models.compiler.ir.passes import PASSES, optimise
from pocketfed.models.compiler.rules import RULES, maths
from tests.models.compiler.harness import assert_trains_like_keras, classifier

PAGE = (Path(__file__).parents[3] / "docs/training-graph.md").read_text()


def frozen_dense():
    x = placeholder((2, 4))
    kernel, bias = constant(np.arange(12).reshape(4, 3), np.float32), constant([1, 2, 3], np.float32)
    return Graph({"x": x}, {"y": relu(matmul(x, kernel) + bias)})


def test_each_op_has_the_code_and_the_options_table_of_the_schema():
    for op in set(Op) - {Op.INPUT, Op.CONSTANT, Op.LOW_RANK}:
        assert op.code == getattr(schema.BuiltinOperator, op.name)
        assert op.options_table is None or hasattr(schema.BuiltinOptions, op.options_table)


def test_each_rule_is_for_an_op_that_tensorflow_has():
    assert "FloorDiv" in RULES
    assert [name for name in RULES if not hasattr(tf.raw_ops, name)] == []


def test_a_graph_prints_its_inputs_its_ops_in_order_and_its_outputs():
    x, y = placeholder((3,)), placeholder(())
    late, early = 1 - x, x / y
    assert str(Graph({"x": x, "y": y}, {"sum": late + early, "same": x}, [early])).splitlines() == [
        "%x: float32[3]",
        "%y: float32[]",
        "%0: float32[3] = DIV(%x, %y)",
        "%1: float32[3] = SUB(1.0, %x)",
        "%2: float32[3] = ADD(%1, %0)",
        "return sum=%2, same=%x",
    ]


def test_the_variable_prints_the_graph_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("POCKETFED_PRINT_IR", "1")
    optimise(frozen_dense(), "dense")
    printed = capsys.readouterr()
    sections = printed.err.strip().split("\n\n")
    headings = ["# dense, as built", *(f"# dense, after {each.__name__}" for each in PASSES)]
    assert [section.splitlines()[0] for section in sections] == headings
    assert f"{sections[0]}\n\n{sections[-1]}\n" in PAGE
    assert printed.out == ""


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_nothing_is_printed_unless_it_is_asked_for(setting, monkeypatch, capsys):
    monkeypatch.delenv("POCKETFED_PRINT_IR", raising=False)
    if setting is not None:
        monkeypatch.setenv("POCKETFED_PRINT_IR", setting)
    optimise(frozen_dense())
    assert capsys.readouterr() == ("", "")


def test_the_documented_rules_make_a_refused_layer_train():
    model = classifier((4,), L.Dense(3), L.Lambda(tf.sinh))
    with pytest.raises(PocketfedError, match="which devices cannot train"):
        assert_trains_like_keras(model)
    with mock.patch.dict(RULES):
        exec(re.search(r"```python\n(@rule.*?)```", PAGE, re.DOTALL)[1], dict(vars(maths)))
        assert_trains_like_keras(model)

"""Quantize an ONNX file to 8 bits, in ways that leave each row's answer its own.

ONNX Runtime's own dynamic quantization takes one scale from all the rows of a call, so a caller's
answer would depend on its neighbours. Weights get 7 bits, since on a processor without VNNI a sum
of two products of 8 bits can overflow.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sageserve.backends.runtimes.artifact import input_name
from sageserve.backends.runtimes.calls import Tensors, Unsupported

_CONTRIB_DOMAIN = "com.microsoft"  # The domain of ONNX Runtime's own operators.
_PLAIN_PRODUCT = {"alpha": 1, "beta": 1, "transA": 0}
_MAX_WEIGHT, _MAX_INPUT = 63, 127
_MIN_WEIGHTS = 2**13  # A smaller layer gains nothing, and is often the one that decides a label.


def quantize_by_row(source: Path, file: Path) -> None:
    """Quantize the dense layers. Each row of their inputs gets its own scale when it arrives."""
    model = onnx.load(source)
    quantizer = _RowQuantizer(model.graph)
    if quantizer.dense_weights <= _convolution_weights(model.graph) // 10:
        raise Unsupported("it has no large dense layers")
    quantizer.rewrite()
    if all(each.domain != _CONTRIB_DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_CONTRIB_DOMAIN, 1))
    onnx.save(model, file, save_as_external_data=True, location=f"{file.name}.data")


def quantize_calibrated(source: Path, file: Path, calls: list[Tensors]) -> None:
    """Quantize all layers, with fixed scales that come from these calls. Convolutions need that."""
    from onnxruntime import quantization

    model = onnx.load(source)
    if _convolution_weights(model.graph) <= _RowQuantizer(model.graph).dense_weights // 10:
        raise Unsupported("it has no large convolutions")
    del model.graph.value_info[:]  # The exporter's shapes can contradict those that are inferred.
    used = {each.name for each in model.graph.input}
    named = ({input_name(i): t.cpu().numpy() for i, t in enumerate(call)} for call in calls)
    feeds = ({name: arrays[name] for name in used} for arrays in named)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quantize_static(
        model,
        file,
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def _convolution_weights(graph: Any) -> int:
    sizes = {each.name: math.prod(each.dims) for each in graph.initializer}
    return sum(sizes.get(node.input[1], 0) for node in graph.node if node.op_type == "Conv")


class _RowQuantizer:
    """Rewrites the products of a graph whose right side is a large matrix of weights."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._matrices = {
            each.name: each
            for each in graph.initializer
            if each.data_type == onnx.TensorProto.FLOAT
            and len(each.dims) == 2
            and math.prod(each.dims) >= _MIN_WEIGHTS
        }
        self._made: set[str] = set()  # Layers that share an input or a matrix round it only once.

    @property
    def dense_weights(self) -> int:
        nodes = filter(self._is_dense, self._graph.node)
        return sum(math.prod(self._matrices[node.input[1]].dims) for node in nodes)

    def rewrite(self) -> None:
        nodes = [
            new
            for node in self._graph.node
            for new in (self._product(node) if self._is_dense(node) else [node])
        ]
        del self._graph.node[:]
        self._graph.node.extend(nodes)
        used = set(_names_read_in(self._graph))
        for name in self._matrices.keys() - used:
            self._graph.initializer.remove(self._matrices[name])

    def _is_dense(self, node: Any) -> bool:
        options = _attributes_of(node)
        if node.op_type not in ("MatMul", "Gemm") or node.input[1] not in self._matrices:
            return False
        return all(options.get(name, plain) == plain for name, plain in _PLAIN_PRODUCT.items())

    def _product(self, node: Any) -> Iterator[Any]:
        (rows, matrix, *bias), (result,) = node.input, node.output
        yield from self._quantize_rows(rows)
        weights = self._quantize_weights(matrix, bool(_attributes_of(node).get("transB")))
        inputs = [f"{rows}.int8", weights, self._one, f"{weights}.scale", self._zero_point]
        unscaled, product = f"{result}.unscaled", f"{result}.product" if any(bias) else result
        yield helper.make_node("MatMulIntegerToFloat", inputs, [unscaled], domain=_CONTRIB_DOMAIN)
        yield helper.make_node("Mul", [unscaled, f"{rows}.scale"], [product])
        if any(bias):
            yield helper.make_node("Add", [product, *bias], [result])

    def _quantize_rows(self, rows: str) -> Iterator[Any]:
        if f"{rows}.int8" in self._made:
            return
        self._made.add(f"{rows}.int8")
        last_axis = self._constant("int8.last_axis", np.array([-1]))
        step = self._constant("int8.step", np.float32(1 / _MAX_INPUT))
        least = self._constant("int8.least", np.float32(1e-30))  # A row of zeros needs a scale too.
        for operator, inputs, output in (
            ("Abs", [rows], "sizes"),
            ("ReduceMax", [f"{rows}.sizes", last_axis], "largest"),
            ("Mul", [f"{rows}.largest", step], "step"),
            ("Max", [f"{rows}.step", least], "scale"),
            ("Div", [rows, f"{rows}.scale"], "scaled"),
            ("QuantizeLinear", [f"{rows}.scaled", self._one, self._zero_point], "int8"),
        ):
            yield helper.make_node(operator, inputs, [f"{rows}.{output}"])

    def _quantize_weights(self, name: str, is_transposed: bool) -> str:
        matrix = numpy_helper.to_array(self._matrices[name])
        matrix, name = (matrix.T, f"{name}.T") if is_transposed else (matrix, name)
        scales = np.maximum(np.abs(matrix).max(0), np.float32(1e-30)) / np.float32(_MAX_WEIGHT)
        self._constant(f"{name}.weights.scale", scales)
        return self._constant(f"{name}.weights", np.round(matrix / scales).astype(np.int8))

    @property
    def _one(self) -> str:
        return self._constant("int8.one", np.float32(1))

    @property
    def _zero_point(self) -> str:
        return self._constant("int8.zero_point", np.uint8(_MAX_INPUT + 1))

    def _constant(self, name: str, value: Any) -> str:
        if name not in self._made:
            self._made.add(name)
            self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _attributes_of(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _names_read_in(graph: Any) -> Iterator[str]:
    yield from (each.name for each in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:  # The branches of an If and a Loop's body are graphs.
            if attribute.HasField("g"):
                yield from _names_read_in(attribute.g)

"""Rewriting a graph's operations as those that kernels/ has."""

from dataclasses import replace

from dlcore.backends.cuda import products
from dlcore.backends.cuda.layout import Digit, View, merged
from dlcore.backends.cuda.parts import Gather, Product, SumParts
from dlcore.backends.cuda.pointwise import HEADS
from dlcore.backends.cuda.products import Gemm, Layer
from dlcore.backends.cuda.reductions import Reduction
from dlcore.backends.cuda.schedule import MAX_ARRAYS
from dlcore.core.graph import Graph, Node, Value
from dlcore.core.op import Op, output_specs
from dlcore.core.spec import FLOAT32, Spec, check_size
from dlcore.ops.conv import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ops.fused import MAPPABLE, Chain, Map, Step
from dlcore.ops.matmul import MatMul
from dlcore.ops.pointwise import Pointwise
from dlcore.ops.reduce import Reduce
from dlcore.ops.shape import Slice, Transpose
from dlcore.ops.window import Window

PRODUCTS = (Conv, ConvInputGrad, ConvWeightGrad, MatMul)
RELUS = (Pointwise("relu"), Pointwise("relu_grad"))
# From this size a weight's update joins the product that makes its gradient, which is then never
# stored. Smaller updates wait, and share one launch.
LARGE_WEIGHT = 1 << 20


def _has_kernel(op: Op, inputs: tuple[Spec, ...]) -> bool:
    is_known = type(op) in (*PRODUCTS, *HEADS, Transpose, Slice)
    return is_known and len(inputs) < MAX_ARRAYS


def can_chain(chain: Chain, inputs: tuple[Spec, ...]) -> bool:
    head, own = chain.head, inputs[: chain.arity]
    if not _has_kernel(head, inputs) or (chain.pool and not isinstance(head, Conv)):
        return False
    if isinstance(head, ConvWeightGrad) or (isinstance(head, MatMul) and head.transpose_a):
        is_split = products.count_splits(_gemms(head, own)) > 1
        return is_split or output_specs(head, own)[0].size >= LARGE_WEIGHT
    return True


def _layer(op: Conv | ConvWeightGrad, inputs: tuple[Spec, ...]) -> Layer:
    if isinstance(op, Conv):
        return Layer(op, inputs[0].shape, inputs[1].shape)
    return Layer(op.conv, inputs[0].shape, output_specs(op, inputs)[0].shape)


def _gemms(op: Op, inputs: tuple[Spec, ...], pool: Window | None = None) -> tuple[Gemm, ...]:
    if isinstance(op, MatMul):
        return (products.matmul(op, *inputs),)
    if isinstance(op, ConvInputGrad):
        return products.input_grad(op, inputs[0].shape, inputs[1].shape)
    assert isinstance(op, Conv | ConvWeightGrad)
    layer = _layer(op, inputs)
    return (layer.forward(pool) if isinstance(op, Conv) else layer.weight_grad(),)


class Lowering:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._packed: dict[tuple[Value, View], Value] = {}

    def add(self, node: Node) -> None:
        """Leaves a Reshape as it is, and so an operation that has only its reference."""
        op = node.op
        is_relu = op in RELUS and set(node.specs) == {Spec(node.outputs[0].spec.shape, FLOAT32)}
        if isinstance(op, (Map, *MAPPABLE)) and not is_relu:
            self._add_map(replace(node, op=Map.of(op, node.specs)))
            return
        chain = Chain.of(op, node.specs)
        if isinstance(chain.head, PRODUCTS):
            self._add_product(chain, node)
        elif isinstance(chain.head, Transpose | Slice):
            offset, strides = chain.head.layout(node.specs[0].shape)
            shape = output_specs(chain.head, node.specs[:1])[0].shape
            source = View((), merged(map(Digit, shape, strides)), offset=offset)
            gather = Gather(chain.head.label, source)
            self.nodes.append(replace(node, op=replace(chain, head=gather)))
        else:
            self.nodes.append(
                replace(node, op=chain) if _has_kernel(chain.head, node.specs) else node
            )

    def _temporary(self, head: Op, inputs: tuple[Value, ...], shape: tuple[int, ...]) -> Value:
        check_size(shape)
        value = Value(Spec(shape, FLOAT32))
        self.nodes.append(Node(Chain(head, len(inputs)), inputs, (value,)))
        return value

    def _add_map(self, node: Node) -> None:
        """A long reduction stops at its parts, and a second Map joins them."""
        op = node.op
        assert isinstance(op, Map)
        if not op.reductions or (plan := Reduction.of(op)).parts == 1:
            self.nodes.append(node)
            return
        shape = (plan.outer, plan.parts, plan.inner)
        parts = {n: Value(Spec(shape, node.outputs[n].spec.dtype)) for n in op.reductions}
        outputs = tuple(parts.get(n, value) for n, value in enumerate(node.outputs))
        self.nodes.append(Node(op, node.inputs, outputs))
        kinds = [reduction.kind for reduction in op.reductions.values()]
        steps = tuple(Step(Reduce(kind, (1,)), (n,)) for n, kind in enumerate(kinds))
        join = Map(shape, len(steps), steps, tuple(range(len(steps), 2 * len(steps))))
        self._add_map(Node(join, tuple(parts.values()), tuple(node.outputs[n] for n in parts)))

    def _pack(self, layer: Layer, images: Value) -> Value:
        """The forward pass and the weight gradient share one packed copy."""
        source, shape = layer.packing()
        if (images, source) not in self._packed:
            gather = Gather("SpaceToDepth", source)
            self._packed[images, source] = self._temporary(gather, (images,), shape)
        return self._packed[images, source]

    def _add_product(self, chain: Chain, node: Node) -> None:
        head, specs = chain.head, node.specs[:2]
        (a, b), others = node.inputs[:2], node.inputs[2:]
        if isinstance(head, Conv | ConvWeightGrad) and _layer(head, specs).is_packed:
            a = self._pack(_layer(head, specs), a)
        if chain.pool and products.can_pool_in_product(chain.pool.window):
            product = Product(head.label, _gemms(head, specs, chain.pool.window))
            self.nodes.append(Node(replace(chain, head=product), (a, b, *others), node.outputs))
            return
        gemms, shape = _gemms(head, specs), output_specs(head, specs)[0].shape
        product = Product(head.label, gemms, products.count_splits(gemms))
        last: Op = product
        inputs: tuple[Value, ...] = (a, b)
        if product.splits > 1:
            last, inputs = SumParts(), (self._temporary(last, inputs, (product.splits, *shape)),)
        if chain.pool:
            last, inputs = chain.pool, (self._temporary(last, inputs, shape),)
        op = Chain(last, len(inputs), epilogue=chain.epilogue)
        self.nodes.append(Node(op, (*inputs, *others), node.outputs))


def lower(graph: Graph) -> None:
    lowering = Lowering()
    for node in graph.nodes:
        lowering.add(node)
    graph.nodes = lowering.nodes

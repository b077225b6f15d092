"""Which nodes of a file the published operator tables of three GPU runtimes lack.

Nothing here runs on a GPU. The facts are from:

- CUDA: ``docs/OperatorKernels.md`` of ONNX Runtime, at commit 8f06330, by operator and type. Its
  opset ranges are left out, since that edition predates most kernels for opset 18.
- TensorRT 10.15: ``docs/operators.md`` of onnx-tensorrt. It computes float64 as float32.
- WebGPU: ``docs/webgpu-operators.md`` in the installed onnxruntime-web, which lists no types.
  WebGPU itself has neither float64 nor 8-bit integers.
"""

import re

import onnx_ir as ir


def _table(rows):
    return {name: set(types.split()) for types, names in rows.items() for name in names.split()}


# Of the types, only these six are recorded: FLOAT DOUBLE INT32 INT64 BOOL UINT8.
CUDA = _table({
    "FLOAT DOUBLE": "ArgMax ArgMin AveragePool BatchNormalization Ceil Conv ConvTranspose Cos "
    "DepthToSpace Einsum Elu Erf Exp Floor Gemm GlobalAveragePool GlobalMaxPool HardSigmoid "
    "InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax MatMul PRelu Reciprocal "
    "ReduceLogSum ReduceLogSumExp ReduceSumSquare Relu Round Selu Sigmoid Sin Softmax Softplus "
    "Sqrt Sum Tanh",
    "FLOAT DOUBLE INT32": "ReduceL1 ReduceL2 ReduceMean ReduceProd",
    "FLOAT DOUBLE INT32 INT64": "Add CumSum Div EyeLike Greater GreaterOrEqual Less LessOrEqual "
    "Max Min Mod Mul Neg Pow Range ReduceSum Sub Tile TopK",
    "FLOAT DOUBLE INT32 INT64 UINT8": "Abs ReduceMax ReduceMin Sign Where",
    "FLOAT DOUBLE INT32 INT64 BOOL": "Equal",
    "FLOAT DOUBLE INT32 INT64 BOOL UINT8": "Cast Compress Concat ConstantOfShape Expand Flatten "
    "Gather GatherElements Identity If Loop Reshape ScatterElements ScatterND Shape Size Slice "
    "Split Squeeze Transpose Trilu Unsqueeze",
    "FLOAT DOUBLE INT64 BOOL": "GatherND",
    "FLOAT DOUBLE INT64 UINT8": "Clip",
    "FLOAT DOUBLE INT32 UINT8": "Resize",
    "FLOAT DOUBLE UINT8": "MaxPool",
    "FLOAT DOUBLE BOOL": "Pad",
    "FLOAT INT32 INT64 BOOL UINT8": "NonZero",
    "BOOL": "And Not Or Xor",
})  # fmt: skip
TENSORRT = _table({
    "FLOAT": "Atan AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum Einsum "
    "Elu Erf Exp Floor Gemm GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish "
    "InstanceNormalization IsInf LayerNormalization LeakyRelu Log LogSoftmax MatMul MaxPool "
    "NonZero PRelu Reciprocal Resize Round STFT Selu Sigmoid Sin Softmax Softplus Sqrt Tanh",
    "FLOAT INT32 INT64": "Abs Add ArgMax ArgMin DepthToSpace Div Equal Gelu Greater GreaterOrEqual "
    "IsNaN Less LessOrEqual Max Min Mod Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu "
    "ScatterElements ScatterND Sign Sub Sum TopK",
    "FLOAT INT32 INT64 BOOL": "Cast CastLike Concat ConstantOfShape Expand EyeLike Flatten Gather "
    "GatherElements GatherND Identity If Loop Reshape Shape Size Slice Split Squeeze Tile "
    "Transpose Trilu Unsqueeze Where",
    "BOOL": "And Not Or Xor",
})  # fmt: skip


def tables(web_package):
    page = (web_package / "docs" / "webgpu-operators.md").read_text()
    names = re.findall(r"^\| (\w+) \| [^|]*ai\.onnx", page, re.MULTILINE)
    webgpu = _table({"FLOAT INT32 INT64 BOOL": " ".join(names)})
    return {"CUDA": CUDA, "TensorRT": TENSORRT, "WebGPU": webgpu}


def missing(model, table):
    """The operators that a table lacks, and the types that it lacks for an operator that it has."""
    found = set()
    for node in model.graph.all_nodes():
        if node.op_type == "Constant":
            continue
        data = node.inputs[1 if node.op_type == "Where" else 0]
        if node.op_type not in table:
            found.add(node.op_type)
        elif data is not None and data.dtype and data.dtype.name not in table[node.op_type]:
            is_double = data.dtype == ir.DataType.DOUBLE
            found.add("float64" if is_double else f"{data.dtype.name.lower()} {node.op_type}")
        elif table is TENSORRT and node.op_type == "ScatterND" and _reduces(node):
            found.add("ScatterND with a reduction")
    return found


def _reduces(node):
    return node.attributes.get_string("reduction", "none") != "none"

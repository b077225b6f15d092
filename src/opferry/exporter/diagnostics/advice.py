"""What to do about each kind of finding: the call to make, and the tutorial to read."""

_NUMPY = "See examples_export/plot_numpy_function.py."
_FLOW = "See examples_export/plot_control_flow.py."
_LOWERING = "See examples_export/plot_own_lowering.py."
_NUMBERS = "See examples_export/plot_wrong_numbers.py."
_FORCES = "See examples_export/plot_forces.py."

OPAQUE_CALL = (
    'Move the call into a function decorated with @opferry.custom_op("mylib::name"), and give that'
    f" onnx= or export with fallback=True. {_NUMPY}"
)
NO_FAKE_KERNEL = (
    'Call it from a function decorated with @opferry.custom_op("mylib::name", shape=...), and give'
    f" that onnx= or export with fallback=True. {_NUMPY}"
)
VALUE_IN_PYTHON = (
    f"Keep the value in a tensor, or move the line into an @opferry.custom_op. {_FLOW}"
)
NO_SOURCE = (
    "Define the model in a file or a notebook cell, and import it again after an edit. Move a "
    f"branch out of a generator. {_FLOW}"
)
STATE_IN_BRANCH = (
    "Keep that state in a local tensor of one type and rank, or change it outside the branch. "
    f"{_FLOW}"
)
WRITE_IN_BRANCH = f"Make a new tensor instead of writing in place: x = x + 1, not x += 1. {_FLOW}"
SAME_OUTPUTS = (
    f"Return the same number of tensors, of the same types and ranks, on every path. {_FLOW}"
)
LIST_AS_OUTPUT = f"Join the items with torch.cat or torch.stack before you return them. {_FLOW}"
LIST_IN_LOOP = f"Use torch.stack on the list, and go on with that tensor. {_FLOW}"
LOOP_OVER_RANGE = f"Loop over a range or a tensor, or use while. {_FLOW}"
FROZEN_SIZE = (
    "Keep the size away from NumPy and from a fixed number, such as in a reshape; or drop the axis"
    f" from dynamic_shapes. {_FLOW}"
)
SIZE_IN_PYTHON = (
    "Declare the sizes that you need with Dim(name, min=, max=), or drop the axis from "
    f"dynamic_shapes. {_FLOW}"
)
RULED_OUT = "Export the model again, with an example that has these sizes."
PYTHON_DRAW = (
    "Draw with torch.rand or torch.randn, which become random nodes, or pass the draw as an input."
    " If it serves only training, call model.eval()."
)
RESEEDING = "Draw the numbers once and keep them in a buffer, or leave the seed to the caller."
FAILS_IN_PYTORCH = "Make the model run on these inputs in PyTorch first."
NOT_CAPTURED = (
    "Rewrite the line with plain tensor operations, or move it into an @opferry.custom_op. "
    f"{_NUMPY}"
)
IN_A_PACKAGE = (
    "Look for an option of that package that avoids the line, try fewer axes in dynamic_shapes, or"
    f" export the parts before and after it apart. Please also report the model to opferry. {_FLOW}"
)
#: Advice to edit the line, which is no use for a line in someone else's package.
EDITS = (VALUE_IN_PYTHON, STATE_IN_BRANCH, WRITE_IN_BRANCH, LIST_IN_LOOP, NOT_CAPTURED, OPAQUE_CALL)
BAD_CALL = "Change the model's inputs, its results or the export's options as the message says."
BAD_EXAMPLE = (
    "Give each example the arguments of the export, and change only its tensors. To vary a number,"
    " pass it as a tensor."
)
NO_OUTPUT = "Return a tensor from forward, or a tuple, list or dict of tensors."
OTHER_OPSET = "Leave opset_version out, or give one from 18 on that your onnx package knows."
TORCHSCRIPT = (
    "Export the module as it was before torch.jit.script or torch.jit.trace. See "
    "examples_export/plot_from_torchscript.py."
)
LIVE_OBSERVER = (
    "Calibrate the model, then call model.apply(torch.ao.quantization.disable_observer)."
)
QUANTISED_MODULE = (
    "Export the float model and pass the file to onnxruntime.quantization.quantize_dynamic or "
    "quantize_static; or export the model from prepare_qat, without convert."
)
WRONG_SHAPE = (
    "Give it a shape= function (or register_fake) that returns empty tensors like its results. "
    f"{_NUMPY}"
)
CUSTOM_OP_WITHOUT_ONNX = (
    f"Give its opferry.custom_op a working onnx= function, or export with fallback=True. {_NUMPY}"
)
NO_KERNEL = (
    "Use a type that ONNX Runtime has, or export with fallback=True and run the model in "
    "opferry.InferenceSession. See examples_ort/plot_float64_kernels.py."
)
UNKNOWN_NODE = (
    "Export with check=False, run it in opferry.InferenceSession(model, kernels=...), and pass "
    "that session to opferry.verify. See examples_ort/plot_python_kernel.py."
)
BAD_NODE = (
    "Correct its translation (onnx= or custom_translation_table), or write the line with other "
    f"operators. {_LOWERING}"
)
WRONG_NUMBERS = (
    "Correct its translation (onnx= or custom_translation_table); with plain torch.onnx.export, "
    f"try opferry.export. {_NUMBERS}"
)
NOT_LOCATED = (
    "Export the model as it is now, and give opferry.verify the ONNXProgram, so that it can name "
    f"the operator. {_NUMBERS}"
)
CAPTURED_DIFFERS = (
    "Look in forward for Python state, writes through .data or NumPy, and code that asks whether "
    f"it is being exported. {_NUMBERS}"
)
ORT_OPTIMISER = (
    "Lower SessionOptions.graph_optimization_level, and pass that session to opferry.verify. "
    f"{_NUMBERS}"
)
STATEFUL = (
    "Pass stateful=True, and feed each output next_state.<name> to the next call as state.<name>. "
    "See examples_export/plot_streaming_filter.py."
)
STATE_IN_PROGRAM = "Export the module itself, not its ExportedProgram, and pass stateful=True."
STATE_OUT_OF_REACH = (
    "Keep what the model remembers in tensor attributes of its own, none a view of another, and "
    "pass stateful=True."
)
GROWING_LIST = "Keep one tensor in place of the list, and extend it with torch.cat."
FIRST_CALL_DIFFERS = (
    "Give the state a starting value in __init__, or call the model once before the export."
)
NO_DERIVATIVE = (
    "Call the operator from a torch.autograd.Function that has a backward method, or detach its "
    f"input if it is to count as a constant. {_FORCES}"
)
GRADIENT_IN_BLOCK = (
    "Take the gradient inside the branch or loop, or compute the value there with a mask. "
    f"{_FORCES}"
)
TOO_STRICT = "Raise rtol and atol, or compute in a wider type."
OUR_BUG = (
    "This is a bug in opferry, not in your model: please report it. Until it is mended, give the "
    f"operator an entry in custom_translation_table, or export with fallback=True. {_LOWERING}"
)


def no_translation(key: str, can_fall_back: bool) -> str:
    table = f"custom_translation_table={{{key}: function}}"
    if can_fall_back:
        return f"Export with fallback=True, or {table}. See examples_ort/plot_torch_fallback.py."
    return f"Export with {table}. {_LOWERING}"

"""What to do about each kind of finding: the call to make, and the tutorial to read."""


def _see(action: str, tutorial: str) -> str:
    return f"{action} See {tutorial}.py."


OPAQUE_CALL = _see(
    'Move the call into a function decorated with @opferry.custom_op("mylib::name"), and give '
    "that onnx= or export with fallback=True.",
    "examples_export/plot_numpy_function",
)
NO_FAKE_KERNEL = _see(
    'Call it from a function decorated with @opferry.custom_op("mylib::name", shape=...), and '
    "give that onnx= or export with fallback=True.",
    "examples_export/plot_numpy_function",
)
VALUE_IN_PYTHON = _see(
    "Keep the value in a tensor, or move the line into an @opferry.custom_op.",
    "examples_export/plot_control_flow",
)
NO_SOURCE = _see(
    "Define the model in a file or a notebook cell, and import it again after an edit. Move a "
    "branch out of a generator.",
    "examples_export/plot_control_flow",
)
STATE_IN_BRANCH = _see(
    "Keep that state in a local tensor of one type and rank, or change it outside the branch.",
    "examples_export/plot_control_flow",
)
WRITE_IN_BRANCH = _see(
    "Make a new tensor instead of writing in place: x = x + 1, not x += 1.",
    "examples_export/plot_control_flow",
)
SAME_OUTPUTS = _see(
    "Return the same number of tensors, of the same types and ranks, on every path.",
    "examples_export/plot_control_flow",
)
LIST_AS_OUTPUT = _see(
    "Join the items with torch.cat or torch.stack before you return them.",
    "examples_export/plot_control_flow",
)
LIST_IN_LOOP = _see(
    "Use torch.stack on the list, and go on with that tensor.", "examples_export/plot_control_flow"
)
LOOP_OVER_RANGE = _see(
    "Loop over a range or a tensor, or use while.", "examples_export/plot_control_flow"
)
FROZEN_SIZE = _see(
    "Keep the size away from NumPy and from a fixed number, such as in a reshape; or drop the axis "
    "from dynamic_shapes.",
    "examples_export/plot_control_flow",
)
SIZE_IN_PYTHON = _see(
    "Declare the sizes that you need with Dim(name, min=, max=), or drop the axis from "
    "dynamic_shapes.",
    "examples_export/plot_control_flow",
)
RULED_OUT = "Export the model again, with an example that has these sizes."
PYTHON_DRAW = (
    "Draw with torch.rand or torch.randn, which become random nodes, or pass the draw as an input. "
    "If it serves only training, call model.eval()."
)
RESEEDING = "Draw the numbers once and keep them in a buffer, or leave the seed to the caller."
FAILS_IN_PYTORCH = "Make the model run on these inputs in PyTorch first."
NOT_CAPTURED = _see(
    "Rewrite the line with plain tensor operations, or move it into an @opferry.custom_op.",
    "examples_export/plot_numpy_function",
)
IN_A_PACKAGE = _see(
    "Look for an option of that package that avoids the line, try fewer axes in dynamic_shapes, or "
    "export the parts before and after it apart. Please also report the model to opferry.",
    "examples_export/plot_control_flow",
)
#: Advice to edit the line, which is no use for a line in someone else's package.
EDITS = (VALUE_IN_PYTHON, STATE_IN_BRANCH, WRITE_IN_BRANCH, LIST_IN_LOOP, NOT_CAPTURED, OPAQUE_CALL)
BAD_CALL = "Change the model's inputs, its results or the export's options as the message says."
BAD_EXAMPLE = (
    "Give each example the arguments of the export, and change only its tensors. To vary a number, "
    "pass it as a tensor."
)
NO_OUTPUT = "Return a tensor from forward, or a tuple, list or dict of tensors."
OTHER_OPSET = "Leave opset_version out, or give one from 18 on that your onnx package knows."
TORCHSCRIPT = _see(
    "Export the module as it was before torch.jit.script or torch.jit.trace.",
    "examples_export/plot_from_torchscript",
)
LIVE_OBSERVER = (
    "Calibrate the model, then call model.apply(torch.ao.quantization.disable_observer)."
)
QUANTISED_MODULE = (
    "Export the float model and pass the file to onnxruntime.quantization.quantize_dynamic or "
    "quantize_static; or export the model from prepare_qat, without convert."
)
WRONG_SHAPE = _see(
    "Give it a shape= function (or register_fake) that returns empty tensors like its results.",
    "examples_export/plot_numpy_function",
)
CUSTOM_OP_WITHOUT_ONNX = _see(
    "Give its opferry.custom_op a working onnx= function, or export with fallback=True.",
    "examples_export/plot_numpy_function",
)
NO_KERNEL = _see(
    "Use a type that ONNX Runtime has, or export with fallback=True and run the model in "
    "opferry.InferenceSession.",
    "examples_ort/plot_float64_kernels",
)
UNKNOWN_NODE = _see(
    "Export with check=False, run it in opferry.InferenceSession(model, kernels=...), and pass "
    "that session to opferry.verify.",
    "examples_ort/plot_python_kernel",
)
BAD_NODE = _see(
    "Correct its translation (onnx= or custom_translation_table), or write the line with other "
    "operators.",
    "examples_export/plot_own_lowering",
)
WRONG_NUMBERS = _see(
    "Correct its translation (onnx= or custom_translation_table); with plain torch.onnx.export, "
    "try opferry.export.",
    "examples_export/plot_wrong_numbers",
)
NOT_LOCATED = _see(
    "Export the model as it is now, and give opferry.verify the ONNXProgram, so that it can "
    "name the operator.",
    "examples_export/plot_wrong_numbers",
)
CAPTURED_DIFFERS = _see(
    "Look in forward for Python state, writes through .data or NumPy, and code that asks whether "
    "it is being exported.",
    "examples_export/plot_wrong_numbers",
)
ORT_OPTIMISER = _see(
    "Lower SessionOptions.graph_optimization_level, and pass that session to opferry.verify.",
    "examples_export/plot_wrong_numbers",
)
STATEFUL = _see(
    "Pass stateful=True, and feed each output next_state.<name> to the next call as state.<name>.",
    "examples_export/plot_streaming_filter",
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
NO_DERIVATIVE = _see(
    "Call the operator from a torch.autograd.Function that has a backward method, or detach its "
    "input if it is to count as a constant.",
    "examples_export/plot_forces",
)
GRADIENT_IN_BLOCK = _see(
    "Take the gradient inside the branch or loop, or compute the value there with a mask.",
    "examples_export/plot_forces",
)
TOO_STRICT = "Raise rtol and atol, or compute in a wider type."
OUR_BUG = _see(
    "This is a bug in opferry, not in your model: please report it. Until it is mended, give the "
    "operator an entry in custom_translation_table, or export with fallback=True.",
    "examples_export/plot_own_lowering",
)


def no_translation(key: str, can_fall_back: bool) -> str:
    table = f"custom_translation_table={{{key}: function}}"
    if can_fall_back:
        return _see(f"Export with fallback=True, or {table}.", "examples_ort/plot_torch_fallback")
    return _see(f"Export with {table}.", "examples_export/plot_own_lowering")

"""`algosel profile`."""

from functools import partial

from algosel import selection
from algosel.cli import flags, problems
from algosel.cli.output import JsonFlag, Progress, console, print_json


def command(
    pasted: problems.Pasted = None,
    input_shape: problems.Input = None,
    weight: problems.Weight = None,
    stride: problems.Stride = None,
    padding: problems.Padding = None,
    dilation: problems.Dilation = None,
    groups: problems.Groups = None,
    transposed: problems.Transposed = False,
    output_padding: problems.OutputPadding = None,
    direction: flags.Direction = None,
    precision: flags.Precision = None,
    layout: flags.Layout = None,
    bias: problems.Bias = False,
    residual: problems.Residual = False,
    activation: problems.Activation = None,
    workload: problems.Workload = None,
    device: flags.LocalDevice = None,
    algorithm: flags.Algorithm = None,
    workspace_limit: problems.WorkspaceLimit = None,
    model: flags.Model = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a convolution and show where its time goes, launch by launch.

    \b
    Examples:
      algosel profile --input 8x64x56x56 --weight 64x64x3x3 --padding 1 --algorithm winograd
      algosel profile --workload torchvision:resnet18 --precision fp16 --layout nhwc --json
    """
    from algosel.profiling import runner
    from algosel.profiling.results import OneOffs
    from algosel.report.profile import profile_report

    geometry = flags.given(
        input=input_shape,
        weight=weight,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        transposed=transposed or None,
        output_padding=output_padding,
    )
    mode = flags.given(precision=precision, layout=layout, direction=direction, activation=activation)
    mode |= flags.given(bias=bias or None, residual=residual or None)
    layers = problems.layers(pasted, workload, geometry, mode)
    one_offs = OneOffs()
    target = problems.limited(runner.open_device(device, one_offs), workspace_limit)
    decide = partial(selection.decide, device=target, algorithm=algorithm or None, model=model)
    advance = Progress(len(layers), "layers").advance if len(layers) > 1 else lambda: None
    profile = runner.run(layers, target, decide, one_offs, advance)
    if as_json:
        print_json(profile.to_dict())
    else:
        console().print(profile_report(profile))

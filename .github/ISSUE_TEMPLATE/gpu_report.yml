name: GPU report
description: Send what `torchwick check` prints on your GPU, whether it passes or not.
title: "GPU report: "
body:
  - type: textarea
    id: report
    attributes:
      label: The report
      description: All that `torchwick check` printed. It names your GPU, its driver and your system.
      render: text
    validations:
      required: true
  - type: textarea
    id: use
    attributes:
      label: What else you ran
      description: The model and the command, and its speed or its error. `torchwick bench MODEL` measures the speed.

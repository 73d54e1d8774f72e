name: Bug report
description: A wrong value, a crash, or a model that became slower
body:
  - type: textarea
    id: program
    attributes:
      label: What you ran, and what happened
      description: A short program, if you can. Say whether eager and stock torch.compile get it right.
    validations:
      required: true
  - type: textarea
    id: selfcheck
    attributes:
      label: The table from `attnpass selfcheck`
      description: It has your versions and your hardware, and shows whether a kernel is wrong on it.
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: The report
      description: "`print(attnpass.explain(model)(*inputs))`"
      render: text

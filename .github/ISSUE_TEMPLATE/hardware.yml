name: Hardware report
description: How the plugins do on your card, whether well or badly
labels: [hardware]
body:
  - type: input
    id: card
    attributes:
      label: The card and its driver
    validations:
      required: true
  - type: textarea
    id: report
    attributes:
      label: vllm-platform-report.json
      description: >-
        Run `vllm-platform selftest --serve` and attach the file that it writes. It holds versions, the device's name,
        the kernels in use and the results.
    validations:
      required: true
  - type: textarea
    id: models
    attributes:
      label: Models that you have served
      description: Each with its `vllm serve` line, and the verdict of `vllm-platform doctor URL`.

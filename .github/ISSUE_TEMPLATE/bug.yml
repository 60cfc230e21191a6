name: Bug report
description: A wrong answer, an error that does not help, or a slowdown
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: What you expected too. Leave out any prompt that you cannot share.
    validations:
      required: true
  - type: textarea
    id: command
    attributes:
      label: The command and the request
      description: Your `vllm serve` line, with the model's name.
      render: shell
    validations:
      required: true
  - type: textarea
    id: info
    attributes:
      label: vllm-platform info
      description: Its whole output.
      render: text
    validations:
      required: true
  - type: textarea
    id: selftest
    attributes:
      label: vllm-platform selftest
      description: Its output from "Unsupported" or "Finished" on, or attach the file from `--json FILE`.
      render: text
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The server's log
      description: From the first warning or error. For a wrong answer, add `vllm-platform doctor MODEL`.
      render: text

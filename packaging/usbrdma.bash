# bash-completion loads this at the first Tab after `usbrdma`.
eval "$(usbrdma completion bash)"

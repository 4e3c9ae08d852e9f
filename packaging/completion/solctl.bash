# Where no word fits, bash offers file names.
_solctl() {
  mapfile -t COMPREPLY < <(compgen -W "$(solctl --complete "${COMP_WORDS[@]:1:COMP_CWORD-1}")" -- "$2")
  [[ ! $3 =~ ^(export|import|compile|run|tune|--input|--output|.*\.(onnx|npy|npz))$ || $2 == -* ]] || COMPREPLY=()
}

_sold() {
  COMPREPLY=()
  [[ $2 != -* ]] || mapfile -t COMPREPLY < <(compgen -W "$(sold --help | grep -oE -- '--[a-z-]+')" -- "$2")
}

complete -o default -F _solctl solctl
complete -o default -F _sold sold

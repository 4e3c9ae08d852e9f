#compdef solctl

if [[ ${words[CURRENT-1]} == (export|import|compile|run|tune|--input|--output|*.onnx|*.npy|*.npz) && $PREFIX != -* ]]; then
  _files
else
  compadd -- ${(f)"$(solctl --complete "${(@)words[2,CURRENT-1]}")"}
fi

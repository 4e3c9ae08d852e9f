complete -c solctl -f -a '(solctl --complete (commandline -opc)[2..])'
complete -c solctl -F -n '__fish_seen_subcommand_from export import compile run tune'

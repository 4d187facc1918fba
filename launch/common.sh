# shellcheck shell=bash
# Functions shared by the launchers. Each launcher's header comment is its usage text.

dry_run=false

# Prints the optional error message $1 and the usage text, and exits with status 2.
exit_with_usage() {
  [[ $# -eq 0 ]] || echo "$0: $1" >&2
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

# Prints the arguments as one line that any POSIX shell parses into the same arguments.
quote_arguments() {
  local argument line='' escaped_quote="'\\''"
  for argument; do
    [[ $argument =~ ^[A-Za-z0-9_./:=,@%+-]+$ ]] || argument="'${argument//\'/$escaped_quote}'"
    line+="${line:+ }$argument"
  done
  printf '%s\n' "$line"
}

# Runs the command, or prints it in a dry run.
run_command() {
  if $dry_run; then quote_arguments "$@"; else "$@"; fi
}

# Like run_command, but the command replaces this process, so it receives the signals.
exec_command() {
  if $dry_run; then quote_arguments "$@"; else exec "$@"; fi
}

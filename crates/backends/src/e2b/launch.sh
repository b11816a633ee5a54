#!/bin/sh
# Runs as root in an E2B sandbox, through envd, and becomes the agent.
# Arguments: the state folder, the uploaded agent in it, and the port.
set -e
state=$1 uploaded=$2 port=$3
chmod 711 "$state"
chmod 700 "$uploaded"
mv -f "$uploaded" "$state/agent"
(umask 077 && printf %s "$SANDGATE_SECRET" >"$state/secret")
unset SANDGATE_SECRET

# In a template that a gateway built, /.sandgate-image holds the image's ENV, WORKDIR and USER.
workdir=$PWD user=
set --
# shellcheck disable=SC1091
[ ! -f /.sandgate-image ] || . /.sandgate-image
mkdir -p "$workdir"
cd "$workdir"
exec env "$@" "$state/agent" serve --state-dir "$state" --listen-port "$port" --user "$user"

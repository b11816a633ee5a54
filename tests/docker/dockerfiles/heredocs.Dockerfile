# syntax=docker/dockerfile:1
FROM debian-test:12
ARG NAME=task
RUN <<EOF
set -e
mkdir /app
# a comment
echo "$NAME" > /app/name
EOF
RUN cat > /app/literal <<'END' && cat <<-END > /app/expanded
$NAME \
END
	$NAME
	END
RUN <<PY
#!/usr/bin/env python3
open("/app/python", "w").write("ran\n")
PY
COPY <<EOF /app/config.toml
name = "${NAME}"
price = \$5
EOF
COPY <<first <<"second" /app/both/
1 $NAME
first
2 $NAME
second

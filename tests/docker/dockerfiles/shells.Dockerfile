FROM debian-test:12
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN echo {a,b}$BASH_VERSINFO > /bash; false | true || echo failed >> /bash
RUN ["/usr/bin/touch", "/$HOME-is-not-expanded"]
RUN [ -f /bash ] && echo "a bracket, not JSON" > /bracket
CMD echo "$HOME"

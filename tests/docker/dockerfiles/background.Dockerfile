FROM debian-test:12
RUN (sleep 300 &) && echo left > /background
RUN cat > /no-input; echo progress >&2
RUN ! pgrep -x sleep

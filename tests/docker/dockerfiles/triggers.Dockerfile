FROM debian-test:12 AS parent
ONBUILD COPY requirements.txt /app/
ONBUILD RUN echo "triggered with $MODE" > /app/log
ENV MODE=parent

FROM parent
MAINTAINER the task's team
ONBUILD ENV FOR=children

# arguments: --target test
FROM debian-test:12 AS base
RUN touch /base
FROM base AS test
ENV MODE=test
COPY tests /tests
FROM base AS release
RUN touch /release

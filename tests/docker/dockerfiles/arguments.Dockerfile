# arguments: --build-arg TAG=12 --build-arg "MESSAGE=two words" --build-arg EMPTY= --build-arg http_proxy=http://p
ARG BASE=debian-test
ARG TAG=latest
ARG ONLY_GLOBAL=hidden
FROM ${BASE}:$TAG
ARG TAG
ARG MESSAGE=default
ARG EMPTY=default
ARG UNSET
ARG DERIVED="v${TAG}.1"
RUN echo "$TAG|$MESSAGE|$EMPTY|${UNSET-unset}|$DERIVED|$ONLY_GLOBAL|$http_proxy" > /arguments
ENV KEPT=$DERIVED MESSAGE=from-env
RUN echo "$MESSAGE" >> /arguments

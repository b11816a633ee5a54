FROM debian-test:12 AS base
ENTRYPOINT ["/bin/false"]
HEALTHCHECK CMD ["true"]
FROM base
ENTRYPOINT []
CMD ["sh", "-c", "sleep \"1\" && echo \u00e9"]
HEALTHCHECK NONE

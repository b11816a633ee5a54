FROM debian-test:12 AS base
COPY scripts/entrypoint.sh /
CMD ["inherited"]
ENTRYPOINT ["/entrypoint.sh"]

FROM base
ENTRYPOINT /entrypoint.sh --shell-form

"""The HTTP front of the server. A request passes these, in this order:

the door        server, app, access, intake, large_bodies
its dialect     openai, openai_responses, anthropic or tgi, which give a `GenerationRequest`
                and share body, fields, structured, tools and unsupported
admission       service, with chats, prompts, constraints, adapters and requests
an engine       engine_client, with backlog and routing; replica, quarantine and supervisor
the way back    choice, generation, the dialect's replies (and blocks), delivery
the record      metrics, with peer_metrics and exposition; journal and spans
"""
